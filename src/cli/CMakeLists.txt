add_library(mach_cli STATIC help.c options.c parse.c)
target_link_libraries(mach_cli PUBLIC mach_base)

# The commands are compiled once, for both programs.
add_library(mach_commands OBJECT bench.c)
target_link_libraries(mach_commands PUBLIC mach_cli mach_engine)

function(mach_program name)
  add_executable(${name} main.c)
  target_link_libraries(${name} PRIVATE mach_commands)
  set_target_properties(${name} PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
  install(TARGETS ${name})
endfunction()

# mach_command(SOURCE LIBRARIES...)
function(mach_command source)
  target_sources(mach_commands PRIVATE ${source})
  target_link_libraries(mach_commands PUBLIC ${ARGN})
endfunction()

mach_program(mach)
if(MACH_ENGINE_ONLY)
  target_compile_definitions(mach_commands PUBLIC MACH_ENGINE_ONLY)
  return()
endif()
mach_program(mach-serve)
target_compile_definitions(mach-serve PRIVATE MACH_SERVE_ONLY)

# One line a command, such as mach_command(pull.c mach_hub).
mach_command(pull.c mach_hub)
mach_command(list.c mach_hub)
mach_command(remove.c mach_hub)
mach_command(convert.c mach_convert mach_hub)
mach_command(interactive.c mach_chat mach_hub)
mach_command(run.c mach_chat)
mach_command(serve.c mach_server)
