# Adds the Vulkan back end to mach_backend if there are Vulkan's headers and glslang. Nothing is linked: the
# loader is opened at run time.
option(MACH_VULKAN "Build the Vulkan back end if there are headers and a shader compiler" ON)
if(NOT MACH_VULKAN OR (CMAKE_CROSSCOMPILING AND NOT MACH_VULKAN_HEADERS))
  return()
endif()
find_path(MACH_VULKAN_HEADERS vulkan/vulkan_core.h HINTS $ENV{VULKAN_SDK}/include)
find_program(MACH_GLSLANG NAMES glslang glslangValidator HINTS $ENV{VULKAN_SDK}/bin)
if(NOT MACH_VULKAN_HEADERS OR NOT MACH_GLSLANG)
  message(STATUS "Building without Vulkan, which needs its headers and glslang")
  return()
endif()
file(STRINGS ${MACH_VULKAN_HEADERS}/vulkan/vulkan_core.h recent REGEX "define VK_KHR_portability_enumeration")
if(NOT recent)
  message(WARNING "Building without Vulkan: its headers are older than 1.3.208")
  return()
endif()

# A shader becomes NAME.spv, and NAME_shader in a generated vulkan_shaders.c. It keeps no names, which could clash
# with Metal's.
set(generated ${CMAKE_CURRENT_BINARY_DIR})
file(GLOB includes CONFIGURE_DEPENDS shaders/*.glsl shaders/*.h shaders/cooperative/*.glsl
  ../gpu/kernel_args.h ../gpu/matrix.h ../gpu/repacked.h)
file(GLOB sources CONFIGURE_DEPENDS shaders/*.comp)
macro(add_shader name source compiler)
  add_custom_command(OUTPUT ${name}.spv
    COMMAND ${compiler} --quiet -g0 --target-env vulkan1.2 -I${PROJECT_SOURCE_DIR}/src ${ARGN} -o ${name}.spv ${source}
    DEPENDS ${source} ${includes} VERBATIM)
  list(APPEND binaries ${generated}/${name}.spv)
  string(APPEND declarations "extern const shader ${name}_shader;\n")
endmacro()
foreach(source IN LISTS sources)
  cmake_path(GET source STEM name)
  add_shader(${name} ${source} ${MACH_GLSLANG})
  if(name MATCHES "^trellis_")
    add_shader(${name}_dot ${source} ${MACH_GLSLANG} -DINTEGER_DOT)
  endif()
endforeach()

# Cooperative matrices need glslang 13. Where the system's is older, scripts/install-glslang may have fetched another.
set(cache $ENV{HOME}/.cache)
if(DEFINED ENV{XDG_CACHE_HOME})
  set(cache $ENV{XDG_CACHE_HOME})
endif()
set(recent_glslang "")
foreach(candidate ${cache}/mach-ci/glslang/bin/glslang ${MACH_GLSLANG})
  execute_process(COMMAND ${candidate} --version OUTPUT_VARIABLE version)
  if(version MATCHES "Glslang Version: [0-9]+:([0-9]+)" AND CMAKE_MATCH_1 GREATER_EQUAL 13)
    set(recent_glslang ${candidate})
  endif()
endforeach()
if(NOT recent_glslang)
  message(WARNING "Building Vulkan without cooperative matrices, so prefill will be much slower. They need "
    "glslang 13 or later: install it, or install micromamba and run scripts/install-glslang.")
endif()
file(GLOB sources CONFIGURE_DEPENDS shaders/cooperative/*.comp)
foreach(source IN LISTS sources)
  cmake_path(GET source STEM name)
  if(recent_glslang)
    add_shader(cooperative_${name} ${source} ${recent_glslang})
  else()
    list(APPEND absent cooperative_${name})
    string(APPEND declarations "extern const shader cooperative_${name}_shader;\n")
  endif()
endforeach()

file(CONFIGURE OUTPUT vulkan_shaders.h CONTENT "#include \"backend/vulkan/device.h\"\n${declarations}")
add_custom_command(OUTPUT vulkan_shaders.c
  COMMAND ${CMAKE_COMMAND} "-DBINARIES=${binaries}" "-DABSENT=${absent}" -P ${CMAKE_CURRENT_SOURCE_DIR}/embed.cmake
  DEPENDS ${binaries} embed.cmake VERBATIM)

add_library(mach_vulkan STATIC cooperative.c device.c launch.c memory.c profile.c queue.c vulkan.c
  ${generated}/vulkan_shaders.c)
target_include_directories(mach_vulkan PRIVATE ${generated})
target_include_directories(mach_vulkan SYSTEM PUBLIC ${MACH_VULKAN_HEADERS})
target_link_libraries(mach_vulkan PUBLIC mach_gpu ${CMAKE_DL_LIBS})
target_link_libraries(mach_backend PRIVATE mach_vulkan)
target_compile_definitions(mach_backend PRIVATE MACH_VULKAN)
