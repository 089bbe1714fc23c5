foreach(name products sublayers)
  mach_test(test_${name} SOURCES test_${name}.c LIBRARIES backend_harness mach_cuda)
endforeach()
target_include_directories(test_products SYSTEM PRIVATE $<TARGET_PROPERTY:mach_cuda,INCLUDE_DIRECTORIES>)

# The emulator also takes the quicker of the tests that every back end must pass.
if(MACH_CUDA_EMULATOR)
  foreach(name fixture sampling tower)
    add_test(NAME emulated_${name} COMMAND test_${name} cuda WORKING_DIRECTORY ${PROJECT_SOURCE_DIR})
    set_tests_properties(emulated_${name} PROPERTIES LABELS cuda)
  endforeach()
  add_test(NAME emulated_ada COMMAND test_sublayers WORKING_DIRECTORY ${PROJECT_SOURCE_DIR})
  set_tests_properties(emulated_ada PROPERTIES LABELS cuda ENVIRONMENT EMULATE_ADA=1)
endif()
