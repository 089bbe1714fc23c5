mach_test(test_viterbi SOURCES test_viterbi.c LIBRARIES mach_convert)
mach_test(test_encoders SOURCES test_encoders.c LIBRARIES mach_convert)

add_executable(design_codebook design_codebook.c)
target_include_directories(design_codebook PRIVATE ${PROJECT_SOURCE_DIR}/tests)
target_link_libraries(design_codebook PRIVATE mach_convert)
