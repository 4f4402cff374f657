"""The handlers that run when the job enters and leaves each instrumented torch function."""
