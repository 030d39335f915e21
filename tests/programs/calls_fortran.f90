! Rank 0 sends 256 KiB to rank 1 through each of Fortran's three bindings, with another call in each.
subroutine through_the_include_file(numbers, count)
    implicit none
    include 'mpif.h'
    integer :: count, numbers(count), status
    call MPI_Bcast(numbers, count, MPI_INTEGER, 0, MPI_COMM_WORLD, status)
end subroutine

subroutine through_the_module(numbers, count)
    use mpi
    implicit none
    integer :: count, numbers(count), sums(count), status
    call MPI_Reduce(numbers, sums, count, MPI_INTEGER, MPI_SUM, 1, MPI_COMM_WORLD, status)
end subroutine

program calls
    use mpi_f08
    implicit none
    integer, parameter :: count = 65536
    integer, save :: numbers(count), sums(count)
    integer :: rank
    call MPI_Init()
    call MPI_Comm_rank(MPI_COMM_WORLD, rank)
    numbers = rank + 1
    call through_the_include_file(numbers, count)
    call through_the_module(numbers, count)
    call MPI_Scan(numbers, sums, count, MPI_INTEGER, MPI_SUM, MPI_COMM_WORLD)
    if (any(sums /= rank + 1)) error stop 3
    call MPI_Finalize()
end program
