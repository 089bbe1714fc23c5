pkg_check_modules(CODECS REQUIRED IMPORTED_TARGET libjpeg libpng libwebp libwebpdemux)
find_package(GIF 5.1 REQUIRED)

add_library(mach_image STATIC decode.c gif.c jpeg.c png.c resize.c webp.c)
target_link_libraries(mach_image PUBLIC mach_base PRIVATE PkgConfig::CODECS GIF::GIF)
