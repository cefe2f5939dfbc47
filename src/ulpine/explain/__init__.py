"""From what the judge found to a `Result`: causes in words, figures on tensors, and what a report draws."""
