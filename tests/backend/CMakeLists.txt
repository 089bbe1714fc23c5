add_library(backend_harness STATIC harness.c)
target_include_directories(backend_harness PUBLIC ${PROJECT_SOURCE_DIR}/tests)
target_link_libraries(backend_harness PUBLIC mach_model PkgConfig::CMOCKA)

foreach(name agreement fixture kernels same_bits sampling)
  mach_test(test_${name} SOURCES test_${name}.c LIBRARIES backend_harness)
endforeach()

add_executable(bench_kernels ${PROJECT_SOURCE_DIR}/bench/kernels.c)
target_link_libraries(bench_kernels PRIVATE mach_backend)
