add_library(mach_engine STATIC
  batch.c capacity.c channel.c engine.c generation.c history.c penalties.c plan.c scheduler.c)
target_link_libraries(mach_engine PUBLIC mach_model mach_backend mach_base Threads::Threads)
