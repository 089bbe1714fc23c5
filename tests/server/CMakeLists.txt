add_executable(mach-scripted ${PROJECT_SOURCE_DIR}/src/cli/main.c scripted_address.c scripted_decoder.c)
target_link_libraries(mach-scripted PRIVATE mach_commands)
if(NOT APPLE) # whose linker cannot wrap symbols
  target_sources(mach-scripted PRIVATE scripted_probe.c)
  target_link_options(mach-scripted PRIVATE LINKER:--wrap=device_probe,--wrap=device_list,--wrap=device_choose)
endif()

mach_test(test_addresses SOURCES test_addresses.c LIBRARIES mach_server)
mach_test(test_fetch SOURCES test_fetch.c scripted_address.c LIBRARIES mach_server)
mach_test(test_item_store SOURCES test_item_store.c LIBRARIES mach_server)
mach_test(test_intake SOURCES test_intake.c LIBRARIES mach_server)
