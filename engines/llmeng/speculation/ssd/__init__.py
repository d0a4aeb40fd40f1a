"""Speculative speculative decoding: the draft has a process and a device of its own, and works while the model does.

A verification ends with some guesses accepted and one more token. While it runs, the draft prepares guesses for the
likeliest of those outcomes. If one comes true, which is a hit, the next guesses are ready; if not, it drafts them then.
"""
