# The arithmetic needs no more than the engine does, so a bare GPU host can test and time it.
set(encoder codebook.c encoder.c gemm.c groups.c head.c hessian.c ldl.c ldlq.c matmul.c refit.c ring.c
  rotation.c survivors.c viterbi.c)
list(TRANSFORM encoder PREPEND encoder/)
add_library(mach_encoder STATIC ${encoder})
target_link_libraries(mach_encoder PUBLIC mach_backend)
if(MACH_SANITIZE) # instrumented, they would take most of every test's time
  set_source_files_properties(encoder/gemm.c encoder/ring.c PROPERTIES COMPILE_OPTIONS "-fno-sanitize=all;-O3")
endif()

if(TARGET mach_cuda)
  set(kernels encoder/gemm_kernel.cu encoder/ldlq_kernel.cu)
  target_sources(mach_encoder PRIVATE encoder/gpu.c ${kernels})
  target_link_libraries(mach_encoder PRIVATE mach_cuda)
  target_include_directories(mach_encoder SYSTEM PRIVATE ${CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES})
  if(MACH_CUDA_EMULATOR)
    set_source_files_properties(${kernels} PROPERTIES LANGUAGE CXX
      COMPILE_OPTIONS "-O2;-ffp-contract=off;-fno-strict-aliasing;-include;language.h")
    target_include_directories(mach_encoder BEFORE PRIVATE ${PROJECT_SOURCE_DIR}/tests/cuda/emulator)
    target_compile_features(mach_encoder PRIVATE cxx_std_17)
  else()
    # Unlike the back end's kernels, they keep subnormal numbers, as the CPU does.
    set_source_files_properties(${kernels} PROPERTIES COMPILE_OPTIONS "-fmad=false;--expt-relaxed-constexpr")
    set_target_properties(mach_encoder PROPERTIES CUDA_STANDARD 17 CUDA_VISIBILITY_PRESET hidden)
  endif()
else()
  target_sources(mach_encoder PRIVATE encoder/no_gpu.c)
endif()

if(NOT MACH_ENGINE_ONLY)
  add_library(mach_convert STATIC
    audit.c calibration.c convert.c corpus.c evaluate.c experts.c ffn.c held_out.c inventory.c layers.c pack.c
    runner.c self_generate.c staging.c tuning.c vocabulary.c writer.c)
  target_link_libraries(mach_convert PUBLIC mach_encoder PRIVATE mach_chat mach_model)
endif()
