add_executable(hub_driver hub_driver.c)
target_link_libraries(hub_driver PRIVATE mach_hub)
