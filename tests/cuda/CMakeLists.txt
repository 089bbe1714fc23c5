foreach(name matmul memory)
  mach_test(test_${name} SOURCES test_${name}.c LIBRARIES backend_harness mach_engine mach_cuda)
  target_include_directories(test_${name} SYSTEM PRIVATE $<TARGET_PROPERTY:mach_cuda,INCLUDE_DIRECTORIES>)
endforeach()
target_link_options(test_memory PRIVATE LINKER:--wrap=cudaMalloc,--wrap=cudaMallocHost,--wrap=cudaMemGetInfo
  LINKER:--wrap=cudaDriverGetVersion,--wrap=cudaGetDeviceProperties,--wrap=cudaGetDeviceProperties_v2
  LINKER:--wrap=platform_memory_available)
mach_test(test_persistent SOURCES test_persistent.c LIBRARIES backend_harness mach_cuda ARGUMENTS --brief)
target_include_directories(test_persistent SYSTEM PRIVATE $<TARGET_PROPERTY:mach_cuda,INCLUDE_DIRECTORIES>)
target_link_options(test_persistent PRIVATE LINKER:--wrap=launch_persistent,--wrap=device_queue_open
  LINKER:--wrap=cudaDeviceGetAttribute)

# The emulator also takes the quicker of the tests that every back end must pass.
if(MACH_CUDA_EMULATOR)
  set_tests_properties(test_persistent PROPERTIES ENVIRONMENT EMULATE_SMS=128)
  foreach(name fixture range sampling sublayers tower)
    add_test(NAME emulated_${name} COMMAND test_${name} cuda WORKING_DIRECTORY ${PROJECT_SOURCE_DIR})
    set_tests_properties(emulated_${name} PROPERTIES LABELS cuda)
  endforeach()
  foreach(name dflash2 draft sweep_depth sweep_shapes commit chained_steps placement)
    add_test(NAME emulated_${name} COMMAND test_${name} cuda --brief WORKING_DIRECTORY ${PROJECT_SOURCE_DIR})
    set_tests_properties(emulated_${name} PROPERTIES LABELS cuda)
  endforeach()
  add_test(NAME emulated_ada COMMAND test_sublayers cuda WORKING_DIRECTORY ${PROJECT_SOURCE_DIR})
  set_tests_properties(emulated_ada PROPERTIES LABELS cuda ENVIRONMENT EMULATE_SM=89)
  add_test(NAME emulated_blackwell COMMAND test_sublayers cuda WORKING_DIRECTORY ${PROJECT_SOURCE_DIR})
  set_tests_properties(emulated_blackwell PROPERTIES LABELS cuda ENVIRONMENT EMULATE_SM=120)
endif()
