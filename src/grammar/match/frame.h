/* A place inside one rule. */
#pragma once

#include "grammar/rules.h"

/* It has no padding and no pointers, so frames are compared, hashed and copied as bytes. */
typedef union frame {
    struct {
        rule_id rule;
        uint32_t at;   /* the automaton's state; the next part; the first word that fits; or items so far */
        uint32_t room; /* characters that a text may still take; for other rules, levels of nesting */
        uint32_t code : 25; /* a character so far; bytes of a word so far; or blanks so far */
        uint32_t left : 3;  /* bytes that the character still needs */
        uint32_t phase : 4; /* 0 before the rule's first byte */
    };
    uint32_t seen[4]; /* below an object's frame: a bit for each of its words */
    uint32_t length;  /* before a thread: its count of frames */
} frame;

_Static_assert(sizeof(frame) == 16, "frames have no padding");
