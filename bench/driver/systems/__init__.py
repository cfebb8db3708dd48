"""One module for each system under test. Servers listen on 127.0.0.1 and last for one `with` block."""
