"""Layer samples, distribution summaries and step reports, computed without waiting for the device."""
