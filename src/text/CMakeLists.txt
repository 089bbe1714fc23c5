pkg_check_modules(PCRE2 REQUIRED IMPORTED_TARGET GLOBAL libpcre2-8)
pkg_check_modules(UTF8PROC REQUIRED IMPORTED_TARGET GLOBAL libutf8proc)

add_library(mach_text STATIC
  unicode.c
  tokenizer.c bpe/added.c bpe/model.c bpe/settings.c bpe/splitter.c bpe/stand_ins.c)
target_link_libraries(mach_text PUBLIC mach_base PRIVATE PkgConfig::PCRE2 PkgConfig::UTF8PROC)
