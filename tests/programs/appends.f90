! Opens the file that its argument names, appends a line, and closes it, at each line of stdin.
program appends
  implicit none
  character(len=200) :: path
  integer :: step, unit, status

  call get_command_argument(1, path)
  do
    read (*, *, iostat=status) step
    if (status /= 0) exit
    open (newunit=unit, file=trim(path), position='append')
    write (unit, '(I0)') step
    close (unit)
    write (*, '(A)') 'appended'
    flush (6)
  end do
end program appends
