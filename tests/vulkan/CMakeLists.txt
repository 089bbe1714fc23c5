add_executable(bench_vulkan ${PROJECT_SOURCE_DIR}/bench/vulkan.c)
target_link_libraries(bench_vulkan PRIVATE mach_model)
