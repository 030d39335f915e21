! Makes each call of ckpt.f90, and prints the outcomes.
include "ckpt.f90"

program steer
  use ckpt
  implicit none
  integer :: outcomes(3)

  outcomes(1) = ckpt_hold()
  outcomes(2) = ckpt_release()
  outcomes(3) = ckpt_checkpoint()
  print '(i0, 1x, i0, 1x, i0)', outcomes
end program
