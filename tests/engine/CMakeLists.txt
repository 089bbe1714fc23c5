add_library(engine_traffic STATIC traffic.c fake_device.c script.c)
target_link_libraries(engine_traffic PUBLIC mach_engine backend_harness)

set(names caching chaining engine image_prompts memory_plan penalties requests scheduling verification)
if(NOT MACH_ENGINE_ONLY)
  list(APPEND names disk loading)
endif()
if(NOT MACH_SANITIZE MATCHES thread) # it has but one
  list(APPEND names draft_length)
endif()
foreach(name IN LISTS names)
  mach_test(test_${name} SOURCES test_${name}.c LIBRARIES engine_traffic)
endforeach()

if(MACH_SANITIZE)
  set(speculation_arguments cpu --brief)
endif()
mach_test(test_speculation SOURCES test_speculation.c LIBRARIES engine_traffic ARGUMENTS ${speculation_arguments})

# Counting allocations takes a linker that can wrap symbols.
if(NOT APPLE)
  target_compile_definitions(test_scheduling PRIVATE WRAPS_MALLOC)
  target_link_options(test_scheduling PRIVATE LINKER:--wrap=malloc,--wrap=calloc,--wrap=realloc)
endif()
