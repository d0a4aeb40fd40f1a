"""Who is ahead: the lead on each workload, and the standings over all of them."""
