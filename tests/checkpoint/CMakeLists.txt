# The Python tests in this folder reach the library through this program.
add_executable(checkpoint_driver checkpoint_driver.c)
target_link_libraries(checkpoint_driver PRIVATE mach_checkpoint)

mach_test(test_codebook SOURCES test_codebook.c LIBRARIES mach_checkpoint)
mach_test(test_synthetic SOURCES test_synthetic.c LIBRARIES mach_checkpoint)
