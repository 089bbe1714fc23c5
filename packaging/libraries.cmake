# Run at install time: copies the libraries that PROGRAM needs into ROOT/lib/mach, with their licences where
# dpkg knows them. Those of the C and C++ runtimes must match the system's drivers, and stay out.
cmake_path(ABSOLUTE_PATH ROOT BASE_DIRECTORY ${CMAKE_INSTALL_PREFIX} NORMALIZE)
file(GET_RUNTIME_DEPENDENCIES EXECUTABLES ${PROGRAM} RESOLVED_DEPENDENCIES_VAR libraries
  PRE_EXCLUDE_REGEXES "^ld-linux" "^lib(c|dl|m|mvec|pthread|resolv|rt|gcc_s|stdc\\+\\+)\\.so")

foreach(library IN LISTS libraries)
  file(REAL_PATH ${library} real)
  cmake_path(GET library FILENAME name)
  file(INSTALL ${real} DESTINATION ${ROOT}/lib/mach TYPE FILE RENAME ${name})

  # dpkg may know a file under /lib or /usr/lib.
  string(REGEX REPLACE "^/usr" "" short ${real})
  list(APPEND patterns "*${short}")
endforeach()

execute_process(COMMAND dpkg-query --search ${patterns} OUTPUT_VARIABLE owners ERROR_QUIET)
string(REGEX MATCHALL "\n[a-z0-9+.-]+" owners "\n${owners}")
foreach(owner IN LISTS owners)
  string(STRIP ${owner} owner)
  if(EXISTS /usr/share/doc/${owner}/copyright)
    file(REAL_PATH /usr/share/doc/${owner}/copyright real)
    file(INSTALL ${real} DESTINATION ${ROOT}/share/mach/licences TYPE FILE RENAME ${owner})
  endif()
endforeach()
