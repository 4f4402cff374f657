"""Code that runs inside the job. It imports only the standard library and the job's own torch."""
