# The Python tests in this folder reach the library through this program.
add_executable(grammar_driver grammar_driver.c)
target_link_libraries(grammar_driver PRIVATE mach_grammar)

mach_test(test_grammar_cache SOURCES test_grammar_cache.c LIBRARIES mach_grammar)
