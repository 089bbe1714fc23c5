add_executable(mach-scripted ${PROJECT_SOURCE_DIR}/src/cli/main.c scripted_decoder.c)
target_link_libraries(mach-scripted PRIVATE mach_commands)
