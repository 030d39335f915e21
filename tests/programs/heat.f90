! Heat along a rod, in ten steps, printing what rounds.h describes. While the gate holds it at a
! step, it goes on computing the next one, and checks that it gets the same each time.
program heat
  use iso_c_binding
  use iso_fortran_env
  implicit none
  include 'mpif.h'
  interface
    integer(c_long) function readlink(path, text, room) bind(c)
      import
      character(c_char) :: path(*), text(*)
      integer(c_size_t), value :: room
    end function
  end interface

  integer, parameter :: cells = 2000, sweeps = 20
  real(real64) :: rod(0:cells + 1), next(0:cells + 1), again(0:cells + 1), moment(1), total(1)
  integer :: rank, ranks, step, i, error, allowed(1)

  call MPI_Init(error)
  call MPI_Comm_rank(MPI_COMM_WORLD, rank, error)
  call MPI_Comm_size(MPI_COMM_WORLD, ranks, error)
  rod = [(sin(0.37d0 * (rank * cells + i))**2, i = 0, cells + 1)]
  if (rank == 0) print '(a)', 'start'

  do step = 1, 10
    call diffuse(next)
    do
      allowed = merge(1, 0, gate_allows(step))
      call MPI_Bcast(allowed, 1, MPI_INTEGER, 0, MPI_COMM_WORLD, error)
      if (allowed(1) == 1) exit
      call diffuse(again)
      if (any(again /= next)) error stop 3
    end do
    rod = next
    if (rank == 0) print '(a, i0, a)', 'step ', step, ' done'
    flush (output_unit)
  end do

  moment = sum([(rod(i) * i, i = 1, cells)])
  call MPI_Reduce(moment, total, 1, MPI_DOUBLE_PRECISION, MPI_SUM, 0, MPI_COMM_WORLD, error)
  if (rank == 0) print '(a, z16.16)', 'checksum ', transfer(total(1), 0_int64)
  call MPI_Finalize(error)

contains

  subroutine diffuse(u)
    real(real64), intent(out) :: u(0:cells + 1)
    integer :: sweep, left, right
    left = modulo(rank - 1, ranks)
    right = modulo(rank + 1, ranks)
    u = rod
    do sweep = 1, sweeps
      call MPI_Sendrecv(u(1), 1, MPI_DOUBLE_PRECISION, left, 0, u(cells + 1), 1, MPI_DOUBLE_PRECISION, right, 0, &
                        MPI_COMM_WORLD, MPI_STATUS_IGNORE, error)
      call MPI_Sendrecv(u(cells), 1, MPI_DOUBLE_PRECISION, right, 1, u(0), 1, MPI_DOUBLE_PRECISION, left, 1, &
                        MPI_COMM_WORLD, MPI_STATUS_IGNORE, error)
      u(1:cells) = u(1:cells) + 0.01d0 * (u(0:cells - 1) - 2 * u(1:cells) + u(2:cells + 1))
    end do
  end subroutine

  logical function gate_allows(wanted)
    integer, intent(in) :: wanted
    character(32) :: text
    real(real64) :: limit
    text = ' '
    gate_allows = .true.
    if (readlink('gate' // c_null_char, text, 32_c_size_t) < 0) return
    read (text, *) limit
    gate_allows = wanted <= limit
  end function
end program
