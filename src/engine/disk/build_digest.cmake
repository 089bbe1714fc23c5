# Run at build time: writes the header OUT, with a digest of the TOOLS and of the files in the list SOURCES.
set(all "${TOOLS}")
foreach(source IN LISTS SOURCES)
  file(SHA256 ${source} one)
  string(APPEND all ${one})
endforeach()
string(SHA256 digest "${all}")
file(WRITE ${OUT} "#define MACH_BUILD_DIGEST \"${digest}\"\n")
