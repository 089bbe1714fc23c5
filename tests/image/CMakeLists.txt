# The Python tests in this folder reach the library through this program.
add_executable(image_driver image_driver.c)
target_link_libraries(image_driver PRIVATE mach_image)
