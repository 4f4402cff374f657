"""One live run: the event collector, the hang watchdogs and the monitor that owns them."""
