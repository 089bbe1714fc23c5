# libFuzzer's targets. They link only in a build by Clang with fuzzer-no-link among its sanitizers.
add_library(fuzz_support OBJECT EXCLUDE_FROM_ALL fuzz.c)
target_link_libraries(fuzz_support PUBLIC mach_server)
target_link_options(fuzz_support INTERFACE -fsanitize=fuzzer)

add_custom_target(fuzzers)
foreach(name cache dialects pack reply safetensors schema template tokenizer)
  add_executable(fuzz_${name} EXCLUDE_FROM_ALL fuzz_${name}.c)
  target_link_libraries(fuzz_${name} PRIVATE fuzz_support)
  add_dependencies(fuzzers fuzz_${name})
endforeach()
target_sources(fuzz_dialects PRIVATE ../server/scripted_decoder.c)
