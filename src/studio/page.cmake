# Run at build time: bundles the page in SOURCE with the libraries in MODULES, and writes its files as page.c.
function(embed path type file)
  file(READ ${file} digits HEX)
  string(LENGTH "${digits}" size)
  string(REGEX REPLACE "(..)" "\\\\x\\1" bytes "${digits}")
  set(rows "${rows}{\"${path}\", \"${type}; charset=utf-8\", \"${bytes}\", ${size} / 2},\n" PARENT_SCOPE)
endfunction()

if(MODULES)
  set(ENV{NODE_PATH} ${MODULES})
  execute_process(COMMAND ${MODULES}/.bin/esbuild ${SOURCE}/app.jsx ${SOURCE}/styles/app.css --bundle --minify
    --format=esm --jsx=automatic --jsx-import-source=preact --entry-names=[name] --outdir=bundle --log-level=warning
    --loader:.woff2=dataurl COMMAND_ERROR_IS_FATAL ANY)

  # The libraries' licences ask to go wherever their code goes.
  file(GLOB licences RELATIVE ${MODULES} ${MODULES}/*/LICENSE*)
  list(FILTER licences EXCLUDE REGEX ^esbuild)
  file(WRITE bundle/licences.txt "")
  foreach(licence IN LISTS licences)
    file(READ ${MODULES}/${licence} text)
    file(APPEND bundle/licences.txt "==== ${licence} ====\n\n${text}\n\n")
  endforeach()

  embed(/ text/html ${SOURCE}/index.html)
  embed(/icon.svg image/svg+xml ${SOURCE}/icon.svg)
  embed(/app.js text/javascript bundle/app.js)
  embed(/app.css text/css bundle/app.css)
  embed(/licences.txt text/plain bundle/licences.txt)
endif()
file(WRITE page.c "#include \"studio/page.h\"\n\nconst page_file page_files[] = {\n${rows}{0}};\n")
