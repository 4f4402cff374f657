"""This process's role in a distributed job. Nothing here starts a collective or waits for another rank."""
