# scripts/test-gpu runs the programs of this folder on a GPU. On the emulator they are ctest's, labelled metal.
add_executable(bench_metal ${PROJECT_SOURCE_DIR}/bench/metal.c ${PROJECT_SOURCE_DIR}/bench/gpu_steps.c)
target_link_libraries(bench_metal PRIVATE mach_backend mach_metal)

set(own matmul tuning)
if(TARGET metal_mock)
  list(APPEND own budgets macs)
endif()
foreach(name IN LISTS own)
  add_executable(test_metal_${name} test_${name}.c)
  target_link_libraries(test_metal_${name} PRIVATE backend_harness mach_engine mach_metal)
endforeach()
target_sources(test_metal_matmul PRIVATE ../backend/gpu_matmul.c)
if(NOT MACH_METAL_EMULATOR)
  return()
endif()

add_custom_target(metal_tests)
function(metal_test name program)
  add_test(NAME metal_${name} COMMAND ${program} ${ARGN} WORKING_DIRECTORY ${PROJECT_SOURCE_DIR})
  set_tests_properties(metal_${name} PROPERTIES LABELS metal)
  add_dependencies(metal_tests ${program})
endfunction()

foreach(name IN LISTS own)
  metal_test(${name} test_metal_${name} metal --brief)
endforeach()
foreach(name agreement batch_invariance chained_steps commit dflash2 draft fixture image_rows range sampling sublayers
  sweep_depth sweep_shapes tower)
  metal_test(${name} test_${name} metal --brief)
endforeach()

# ---- Faults that must be caught. test_gates.py plants those that do not compile ----

# plant(FROM TO OLD NEW)
function(plant from to old new)
  add_custom_command(OUTPUT ${to}
    COMMAND ${CMAKE_COMMAND} -DFROM=${from} -DTO=${to} -DOLD=${old} -DNEW=${new} -P ${CMAKE_CURRENT_SOURCE_DIR}/plant.cmake
    DEPENDS metal_source ${from} plant.cmake VERBATIM)
endfunction()

# planted_test(NAME COMPLAINT SOURCE...): the sources take the place of their originals in the libraries.
function(planted_test name complaint)
  add_executable(planted_${name} start_tiny_pack.c ${ARGN})
  target_include_directories(planted_${name} BEFORE PRIVATE ${CMAKE_CURRENT_BINARY_DIR}/${name})
  target_compile_definitions(planted_${name} PRIVATE $<TARGET_PROPERTY:mach_metal,COMPILE_DEFINITIONS>)
  target_link_libraries(planted_${name} PRIVATE backend_harness mach_metal)
  metal_test(catches_${name} planted_${name})
  set_tests_properties(metal_catches_${name} PROPERTIES PASS_REGULAR_EXPRESSION "${complaint}")
endfunction()

set(source ${PROJECT_SOURCE_DIR}/src/backend/metal)
set(here ${CMAKE_CURRENT_BINARY_DIR})

plant(${MACH_METAL_TEXT} ${here}/barrier/kernels.metal "sync_threads[()]+[^r]+return g.expert" "return g.expert")
compile_kernels(barrier/kernels.o on_fibers.clcpp ${here}/barrier/kernels.metal -c -O1 -march=native -fPIC)
planted_test(barrier "failed the Metal self-test" ${here}/barrier/kernels.o)

plant(${source}/objc.h ${here}/selector/backend/metal/objc.h "memoryBarrierWithScope:" "memoryBarrierForScope:")
planted_test(selector "does not recognise the selector memoryBarrierForScope:"
  ${source}/objc.c ${here}/selector/backend/metal/objc.h)

plant(${source}/pipelines.c ${here}/leak/pipelines.c "SEND.release, options." "(void)options")
planted_test(leak "leaked a MTLCompileOptions" ${here}/leak/pipelines.c)
