#pragma once
// What device code can use of this header is built into NVRTC.
#include <stddef.h>
