"""Errors that bad input causes."""


class BadInput(Exception):
    """Describes invalid user input. The command line prints the message and exits with status 2."""


# The errors that well-typed data raises for out-of-range values, such as a negative size or a time of 1e300.
# A TypeError or an AttributeError on validated data is a bug in gpumon, and must not be reported as damage.
VALUE_ERRORS = (ArithmeticError, EOFError, LookupError, RecursionError, ValueError)

# The errors that unvalidated data raises. Catch these only around the code that decodes it.
DECODING_ERRORS = (*VALUE_ERRORS, AttributeError, RuntimeError, TypeError)
