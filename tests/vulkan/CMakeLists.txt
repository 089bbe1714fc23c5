# These need a Vulkan driver, so only `ctest -C Vulkan -L vulkan` runs them, which is `make test-vulkan`.
function(vulkan_test name)
  add_test(NAME vulkan_${name} CONFIGURATIONS Vulkan COMMAND ${ARGN} WORKING_DIRECTORY ${PROJECT_SOURCE_DIR})
  set_tests_properties(vulkan_${name} PROPERTIES LABELS vulkan FAIL_REGULAR_EXPRESSION "Validation (Error|Warning)")
endfunction()

set(own choices matmul ranges)
if(CMAKE_SYSTEM_NAME STREQUAL Linux) # for the linker's --wrap
  list(APPEND own bench faults)
endif()
foreach(name IN LISTS own)
  add_executable(test_vulkan_${name} test_${name}.c)
  target_link_libraries(test_vulkan_${name} PRIVATE backend_harness mach_vulkan)
  vulkan_test(${name} test_vulkan_${name} vulkan)
  list(APPEND programs test_vulkan_${name})
endforeach()
target_include_directories(test_vulkan_choices PRIVATE $<TARGET_PROPERTY:mach_vulkan,BINARY_DIR>)
target_sources(test_vulkan_matmul PRIVATE ../backend/gpu_matmul.c)
target_sources(test_vulkan_ranges PRIVATE ../backend/random_tower.c)
if(TARGET test_vulkan_faults)
  target_link_libraries(test_vulkan_faults PRIVATE mach_engine)
  target_link_options(test_vulkan_faults PRIVATE -Wl,--wrap=dlsym,--wrap=access,--wrap=metal_probe)
  target_sources(test_vulkan_bench PRIVATE ${PROJECT_SOURCE_DIR}/src/cli/bench.c)
  target_compile_definitions(test_vulkan_bench PRIVATE MACH_ENGINE_ONLY)
  target_link_libraries(test_vulkan_bench PRIVATE mach_cli mach_engine)
  target_link_options(test_vulkan_bench PRIVATE -Wl,--wrap=engine_submit,--wrap=engine_close)
endif()

# The tests that every back end must pass, as briefly as suits a software renderer.
foreach(name dflash2 draft fixture range batch_invariance sampling sublayers sweep_depth sweep_shapes tower
  commit chained_steps placement)
  vulkan_test(${name} test_${name} vulkan --brief)
  list(APPEND programs test_${name})
endforeach()
add_custom_target(vulkan_tests DEPENDS ${programs})

add_executable(bench_vulkan ${PROJECT_SOURCE_DIR}/bench/vulkan.c ${PROJECT_SOURCE_DIR}/bench/gpu_steps.c)
target_link_libraries(bench_vulkan PRIVATE mach_model)
