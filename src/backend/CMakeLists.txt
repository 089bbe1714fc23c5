add_library(mach_backend STATIC
  backend.c
  cpu/attention.c cpu/cpu.c cpu/deltanet.c cpu/mlp.c cpu/product.c cpu/sample.c cpu/stream.c
  cpu/kernels/kernels.c cpu/kernels/reference.c)
target_link_libraries(mach_backend PUBLIC mach_checkpoint mach_base)

if(EXISTS ${CMAKE_CURRENT_SOURCE_DIR}/cuda/CMakeLists.txt)
  add_subdirectory(cuda)
endif()
