# Run at build time: writes the C file OUT, with a digest of the TOOLS and of the files in the list SOURCES.
set(all "${TOOLS}")
foreach(source IN LISTS SOURCES)
  file(SHA256 ${source} one)
  string(APPEND all ${one})
endforeach()
string(SHA256 digest "${all}")
file(WRITE ${OUT} "const char build_digest[] = \"${digest}\";\n")
