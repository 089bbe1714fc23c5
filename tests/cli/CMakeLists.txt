mach_test(test_options SOURCES test_options.c LIBRARIES mach_cli)
