// A sum of chains of blocks that all read one x; see fused.py. A chain's last products are
// normalised and added in one pass, and the earlier ones only as the next block reads them.
#pragma once

#include "dense.h"
#include "separable.h"

namespace sum {

struct Arguments : Batch {  // field for field as in cpu.py
  long count, y_pitch;
  const BlockArguments* each;
  const real *onto, *keep, *y_gradient;
  real *y, *x_gradient;
};

struct Layout : Arguments {
  std::vector<Block> blocks;
  std::vector<const Block*> ends;  // of the chains

  explicit Layout(const Arguments& arguments) : Arguments(arguments), blocks(each, each + count) {
    for (long b = 0; b < count; b++) {
      Block& block = blocks[b];
      if (block.follows) block.before = &blocks[b - 1];
      if (b + 1 < count && blocks[b + 1].follows) continue;
      block.keep = keep;
      block.y_gradient = y_gradient;
      block.y_pitch = y_pitch;
      ends.push_back(&block);
    }
  }

  // Calls visit(image, band, chain), with a band of y staying in the cache for all chains.
  template <class Visit> void each_band(Visit visit) const {
    each_image(true, [&](long, long n) {
      ends[0]->each_band(n, [&](const Band band) {
        for (size_t chain = 0; chain < ends.size(); chain++) visit(n, band, chain);
      });
    });
  }
};

static void normalise(const Layout& u) {
  std::vector<std::vector<Affine>> norms;
  for (const Block* end : u.ends) norms.push_back(end->norms());
  u.each_band([&](long n, const Band band, size_t chain) {
    const Block& end = *u.ends[chain];
    const bool is_first = chain == 0, adds = u.onto || !is_first;
    const real* so_far = is_first && u.onto ? u.onto : u.y;
    const long pitch = so_far == u.y ? end.outputs : u.y_pitch;
    for (long v = 0; v < end.out_depth; v++) {
      Affine norm = norms[chain][v];
      norm.gain *= end.kept(n);
      norm.shift *= end.kept(n);
      const auto product = end.column(end.product, end.outputs, band, v);
      const auto y = end.column(u.y, end.outputs, band, v);
      const auto onto = end.column(so_far, pitch, band, v);
      for (long p = 0; p < band.pixels; p++) {
        product.prefetch(p + band.pixels);
        if (is_first) onto.prefetch(p + band.pixels);
        if (is_first) y.prefetch(p + band.pixels);
        y.store(p, adds ? norm(product[p]) + onto[p] : norm(product[p]));
      }
    }
  });
}

static void forward(const Layout& u) {
  for (const Block& block : u.blocks)
    if (block.is_dense) dense::convolve(dense::Layout(block));
    else separable::convolve(separable::Layout(block));
  normalise(u);
}

static void norm_gradients(const Layout& u) {
  std::vector<NormSums> sums;
  for (const Block* end : u.ends) sums.emplace_back(*end);
  u.each_band([&](long n, const Band band, size_t chain) { sums[chain].add(n, band); });
  for (const NormSums& own : sums) own.write();
}

// Returns the memory of the gradient that it hands to the block before it.
static std::unique_ptr<vec[]> backward_within_chain(Block& block, Block& before) {
  std::unique_ptr<vec[]> between(new vec[vectors(before.images * before.pixels * before.outputs)]);
  before.y_gradient = block.x_gradient = scalars(between.get());
  before.y_pitch = before.outputs;
  NormSums sums(before);
  separable::backward(separable::Layout(block), &sums);
  sums.write();
  return between;
}

static void backward_to_x(const Block& block) {
  if (!(block.x_gradient || block.depthwise_gradient || block.weight_gradient)) return;
  if (block.is_dense) dense::backward(dense::Layout(block));
  else separable::backward(separable::Layout(block), nullptr);
}

static void backward(Layout&& u) {
  norm_gradients(u);
  std::unique_ptr<vec[]> between;
  bool has_begun = false;
  for (long b = u.count - 1; b >= 0; b--) {
    Block& block = u.blocks[b];
    if (block.follows) {
      between = backward_within_chain(block, u.blocks[b - 1]);
      continue;
    }
    block.x_gradient = u.x_gradient;
    block.adds = has_begun;
    backward_to_x(block);
    has_begun = true;
    between.reset();  // so that the next chain gets memory that is in the cache
  }
}

}  // namespace sum
