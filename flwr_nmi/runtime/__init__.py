"""Keep the monitor's failures, memory, random draws and clients' text from harming the app."""
