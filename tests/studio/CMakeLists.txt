# Studio's tests are in Python, and drive the programs.
