add_library(backend_harness STATIC drafting.c harness.c judge.c large_model.c)
target_include_directories(backend_harness PUBLIC ${PROJECT_SOURCE_DIR}/tests)
target_link_libraries(backend_harness PUBLIC mach_model PkgConfig::CMOCKA)

mach_test(test_common SOURCES test_common.c LIBRARIES backend_harness)
mach_test(test_device_table SOURCES test_device_table.c LIBRARIES backend_harness)
mach_test(test_quantize SOURCES test_quantize.c LIBRARIES backend_harness)
mach_test(test_kernels SOURCES test_kernels.c plain_kernels.c LIBRARIES backend_harness)

# Many processors that lack AVX-VNNI have the same instructions in AVX-512's encoding, and can test its kernels so.
if(CMAKE_SYSTEM_PROCESSOR MATCHES "^(x86_64|amd64|AMD64)$" AND NOT MACH_SANITIZE)
  set(vnni ${PROJECT_SOURCE_DIR}/src/backend/cpu/kernels/avx_vnni.c)
  mach_test(test_kernels_evex SOURCES test_kernels.c plain_kernels.c ${vnni} LIBRARIES backend_harness)
  target_compile_definitions(test_kernels_evex PRIVATE VNNI_AS_EVEX)
  set_source_files_properties(${vnni} PROPERTIES COMPILE_OPTIONS "-mfma;-mf16c;-mavx512vl;-mavx512vnni")
endif()

# A sanitizer sees every instruction set in test_kernels. Whole models on all of them would take it minutes.
if(MACH_SANITIZE)
  set(devices cpu)
  set(brief --brief)
endif()
foreach(name agreement dflash2 draft fixture image_rows batch_invariance sampling commit)
  mach_test(test_${name} SOURCES test_${name}.c LIBRARIES backend_harness ARGUMENTS ${devices})
endforeach()
mach_test(test_chained_steps SOURCES test_chained_steps.c LIBRARIES backend_harness ARGUMENTS reference)

# The reference and the portable kernels would take minutes over these. test_agreement holds every instruction set
# to the same bits.
foreach(name sublayers sweep_depth sweep_shapes)
  mach_test(test_${name} SOURCES test_${name}.c LIBRARIES backend_harness ARGUMENTS cpu ${brief})
endforeach()

# Only GPUs have placements, so tests/cuda, tests/vulkan and `make test-gpu` run this one.
add_executable(test_placement test_placement.c)
target_link_libraries(test_placement PRIVATE backend_harness)

# test_draft_folders.py reaches the reference back end through this program.
add_executable(draft_driver draft_driver.c)
target_link_libraries(draft_driver PRIVATE backend_harness)

add_executable(list_gpus list_gpus.c)
target_link_libraries(list_gpus PRIVATE mach_backend)

add_executable(bench_kernels ${PROJECT_SOURCE_DIR}/bench/kernels.c)
target_link_libraries(bench_kernels PRIVATE mach_backend)

mach_test(test_tower SOURCES test_tower.c random_tower.c LIBRARIES backend_harness ARGUMENTS ${devices})
mach_test(test_range SOURCES test_range.c random_tower.c LIBRARIES backend_harness ARGUMENTS ${devices})
add_executable(bench_tower ${PROJECT_SOURCE_DIR}/bench/tower.c random_tower.c)
target_include_directories(bench_tower PRIVATE ${PROJECT_SOURCE_DIR}/tests)
target_link_libraries(bench_tower PRIVATE mach_model)
