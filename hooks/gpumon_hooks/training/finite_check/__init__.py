"""The check for non-finite values before and after each optimizer step, and the evidence saved on a failure."""
