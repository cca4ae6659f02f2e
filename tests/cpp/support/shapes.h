#pragma once

// Shapes that between them reach every GPU kernel, and every branch of both backends' schedules.

#include <vector>

#include "fakequant/tensor.h"

namespace fakequant::testing {

struct Geometry {
  Shape shape;
  // A scheme's options.
  const char* groups;
};

inline const std::vector<Geometry>& Geometries() {
  static const std::vector<Geometry> kGeometries = {
      // One group: a scalar, one block, a last vector that is short, several rounds, two passes.
      {{}, ""},
      {{1000}, ""},
      {{1027}, ""},
      {{20000}, ""},
      {{140003}, ""},
      // Runs: of the block formats, odd ones, and more of them than a table holds.
      {{37, 256}, "block=32"},
      {{9, 1040}, "block=16"},
      {{11, 1024}, "block=128"},
      {{9005}, "block=32"},
      {{70, 100}, "block=32"},
      {{50, 104}, "block=32"},
      {{5, 1001}, "block=7"},
      {{1500, 3}, "block=2"},
      {{3, 1001}, "block=48"},
      {{5000}, "block=1"},
      {{2100, 2}, "block=-1"},
      // Rows: several to a block, in registers, odd, and too long to fuse.
      {{45, 200}, "axis=0"},
      {{300, 27}, "axis=0"},
      {{9, 300}, "axis=0"},
      {{3, 8192}, "block=-1"},
      {{7, 1025}, "axis=0"},
      {{2, 70000}, "axis=0"},
      // Columns: wide, narrow, and too tall to fuse.
      {{2, 1025}, "axis=1"},
      {{1025, 2, 3}, "axis=1"},
      {{5, 4200}, "axis=1"},
      {{130, 72}, "axis=1"},
      {{2200, 64}, "axis=1"},
      {{9000, 3}, "axis=1"},
      // Channels with planes that are odd, whole vectors, and larger than a block.
      {{9, 24, 7, 7}, "axis=1"},
      {{6, 10, 8, 8}, "axis=1"},
      {{4, 8, 515}, "axis=1"},
      {{300, 2, 240}, "axis=1"},
      {{8, 2, 9000}, "axis=1"},
      // Blocks down an inner axis, whole and ragged.
      {{96, 136}, "axis=0,block=32"},
      {{3, 70, 40}, "axis=1,block=32"},
      {{40, 64, 3}, "axis=1,block=16"},
      {{2, 70, 49}, "axis=1,block=32"},
      // Tiles: large, small, as wide as the matrix, and split with a short last one.
      {{200, 264}, "block=128x128"},
      {{2, 50, 48}, "block=4x8"},
      {{3, 21, 23}, "block=5x3"},
      {{3, 10, 40}, "block=4x64"},
      {{400, 400}, "block=384x384"},
  };
  return kGeometries;
}

}  // namespace fakequant::testing
