"""Speculative decoding: guess a sequence's next tokens, and verify all the guesses in one step.

A token is sampled after each guess as usual, and counts if the guesses up to it equal the tokens sampled before it. A
draw depends only on logits, seed and position, so the output is what it would have been without guessing, at any
temperature.
"""
