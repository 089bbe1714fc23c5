# Adds the CUDA back end to mach_backend if there is a CUDA compiler, or if the emulator is asked for.

set(host arena.c attention_plan.c cuda.c driver_version.c forward.c graphs.c metadata.c model.c pinned.c repack.c
  runtime.c scratch.c stager.c tower.c upload.c upload_embedding.c upload_model.c)
set(kernels add_norm.cu attention_merge.cu attention_q8.cu attention_q64.cu attention_q128.cu block_conv.cu
  chain.cu conv1d.cu deltanet.cu embed.cu gemm.cu gemv.cu grouped_gemv.cu make_input.cu persistent/persistent.cu
  qk_norm_rope.cu route.cu sample.cu swiglu.cu tower_attention.cu tower_rows.cu)

if(MACH_CUDA_EMULATOR)
  set(emulator ${PROJECT_SOURCE_DIR}/tests/cuda/emulator)
  add_library(mach_cuda STATIC ${host} ${kernels} ${emulator}/emulator.cpp)
  target_link_libraries(mach_cuda PRIVATE fibers)
  set_source_files_properties(${kernels} PROPERTIES LANGUAGE CXX)
  target_include_directories(mach_cuda BEFORE PRIVATE ${emulator})
  target_compile_features(mach_cuda PRIVATE cxx_std_17)
  target_compile_options(mach_cuda PRIVATE "$<$<COMPILE_LANGUAGE:CXX>:-O2;-ffp-contract=off;-fno-strict-aliasing>")
elseif(CMAKE_CUDA_COMPILER_LOADED)
  add_library(mach_cuda STATIC ${host} ${kernels})
  set_target_properties(mach_cuda PROPERTIES CUDA_STANDARD 17 CUDA_VISIBILITY_PRESET hidden)
  target_include_directories(mach_cuda SYSTEM PRIVATE ${CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES})
  # -fmad=false: as for C, the source alone decides which multiply-adds are fused.
  target_compile_options(mach_cuda PRIVATE "$<$<COMPILE_LANGUAGE:CUDA>:-fmad=false;-ftz=true;--expt-relaxed-constexpr>")
  if(MACH_WERROR)
    target_compile_options(mach_cuda PRIVATE "$<$<COMPILE_LANGUAGE:CUDA>:-Werror=all-warnings>")
  endif()
else()
  return()
endif()

target_link_libraries(mach_cuda PUBLIC mach_backend_common mach_checkpoint mach_base ${CMAKE_DL_LIBS})
target_link_libraries(mach_backend PRIVATE mach_cuda)
target_compile_definitions(mach_backend PRIVATE MACH_CUDA)
target_link_libraries(mach_cuda PRIVATE mach_backend) # for backend_refuse
