// Fits a line by gradient descent to points that are spread over the ranks. MPI starts the ranks,
// and Shoal sums their gradients.

#include <mpi.h>
#include <shoal/mpi.h>

#include <array>
#include <iostream>

namespace {

constexpr int points = 1000;

void fit(shoal::Communicator& comm) {
  double slope = 0;
  double intercept = 0;
  for (int step = 0; step < 200; ++step) {
    std::array<double, 2> gradient{};
    for (int point = comm.rank(); point < points; point += comm.size()) {
      const double x = 2.0 * point / points - 1;
      const double error = (slope * x + intercept) - (3 * x + 2);
      gradient[0] += error * x / points;
      gradient[1] += error / points;
    }
    comm.all_reduce(gradient);
    slope -= gradient[0];
    intercept -= gradient[1];
  }
  if (comm.rank() != 0) return;
  std::cout << "y = " << slope << "x + " << intercept << " (ranks: " << comm.size()
            << ", nodes: " << comm.nodes() << ")\n";
}

}  // namespace

int main(int argc, char** argv) {
  MPI_Init(&argc, &argv);
  try {
    shoal::Communicator comm = shoal::from_mpi(MPI_COMM_WORLD);
    fit(comm);
  } catch (const shoal::Error& error) {
    std::cerr << error.what() << '\n';
    MPI_Abort(MPI_COMM_WORLD, 1);
  }
  MPI_Finalize();
}
