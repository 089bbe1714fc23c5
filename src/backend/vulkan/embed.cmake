# Writes vulkan_shaders.c, with the words of each SPIR-V file in BINARIES.
set(text "#include \"vulkan_shaders.h\"\n")
foreach(binary IN LISTS BINARIES)
  cmake_path(GET binary STEM name)
  file(READ ${binary} bytes HEX)
  string(REGEX REPLACE "(..)(..)(..)(..)" "0x\\4\\3\\2\\1,\n" words "${bytes}")
  string(APPEND text "static const uint32_t ${name}_code[] = {\n${words}};\n"
    "const shader ${name}_shader = {\"${name}\", ${name}_code, sizeof ${name}_code};\n")
endforeach()
file(WRITE vulkan_shaders.c "${text}")
