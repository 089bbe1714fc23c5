mach_test(test_options SOURCES test_options.c LIBRARIES mach_cli)
if(TARGET mach_convert)
  mach_test(test_logit_error SOURCES test_logit_error.c ${PROJECT_SOURCE_DIR}/src/cli/device_test.c LIBRARIES mach_convert)
endif()
