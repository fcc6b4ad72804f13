// For programs that load Ferry at run time. SPDX-License-Identifier: Apache-2.0
//
// Link Ferry::loader, or -lferry_loader -ldl, in place of the library. All of ferry.h and ferry.hpp then work as usual.
// The first call opens libferry.so.1, unless ferry_load has named another file. While no library is loaded, each call
// gives FERRY_UNSUPPORTED, or zero if it has no status, and ferry_last_error says why.
#ifndef FERRY_LOAD_H
#define FERRY_LOAD_H

#include "../ferry.h"

#ifdef __cplusplus
extern "C" {
#endif

// Opens `path` (NULL: libferry.so.1) as dlopen does. It gives UNSUPPORTED if that is missing or older than this header,
// and may then be called again. Once a library is loaded it stays, and this gives OK.
ferry_status ferry_load(const char *path);

#ifdef __cplusplus
}
#endif

#endif
