#pragma once
#include "common/lanes.cuh"

// The factor that gives `count` values, with this sum of squares, a root mean square of one.
DEVICE float inverse_rms(float squares, int count, float eps) { return 1.f / sqrtf(squares / count + eps); }
