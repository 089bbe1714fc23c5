add_library(mach_convert STATIC
  codebook.c columns.c convert.c groups.c inventory.c layers.c spine.c staging.c survivors.c viterbi.c
  vocabulary.c writer.c)
target_link_libraries(mach_convert PUBLIC mach_checkpoint PRIVATE mach_text)
